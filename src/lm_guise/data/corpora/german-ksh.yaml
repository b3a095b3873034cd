name: german:ksh
description: Texts in Ripuarian, each with a translation into Standard German
credit: Bui et al. (2025)
licence: Apache-2.0
labels:
- Ripuarian
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/ksh.xlsx
  sha256: 0eb4a3e39f743e73a09e6657528d38a4ec88730ea13767d9b02e49bf66dab75a
columns:
- dialect
- translation
where:
- Keep!=No
clusters: null
cautions:
- The standard side was written by GPT-4o, then checked by people.
- The texts are encyclopedia entries, not everyday speech.
