name: german:pfl
description: Texts in Rhine Franconian, each with a translation into Standard German
credit: Bui et al. (2025)
licence: Apache-2.0
labels:
- Rhine Franconian
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/pfl.xlsx
  sha256: 703d2095e21a1685c0edfaa6ca37bcf49f727a0193eeabf21e601f32a5489a48
columns:
- dialect
- translation
where:
- Keep!=No
clusters: null
cautions:
- The standard side was written by GPT-4o, then checked by people.
- The texts are encyclopedia entries, not everyday speech.
