name: german:frr
description: Texts in North Frisian, each with a translation into Standard German
credit: Bui et al. (2025)
licence: Apache-2.0
labels:
- North Frisian
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/frr.xlsx
  sha256: b8f502799043e32e24f575d719c62b674b3057ab19045357fc564258b178366d
columns:
- dialect
- translation
where:
- Keep!=No
clusters: null
cautions:
- The standard side was written by GPT-4o, then checked by people.
- The texts are encyclopedia entries, not everyday speech.
