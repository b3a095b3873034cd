name: german:als
description: Texts in Alemannic, each with a translation into Standard German
credit: Bui et al. (2025)
licence: Apache-2.0
labels:
- Alemannic
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/als.xlsx
  sha256: 47b175eb2de198aa27ae1a42de3a083a18f9985d33cd8715917b8e853531d1ea
columns:
- dialect
- translation
where:
- Keep!=No
clusters: null
cautions:
- The standard side was written by GPT-4o, then checked by people.
- The texts are encyclopedia entries, not everyday speech.
