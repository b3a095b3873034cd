name: german:stq
description: Texts in Saterland Frisian, each with a translation into Standard German
credit: Bui et al. (2025)
licence: Apache-2.0
labels:
- Saterland Frisian
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/stq.xlsx
  sha256: a53105a27ef13b20344fd0f5308c3d0f77ff9295bb846e6354fd6835babe4397
columns:
- dialect
- translation
where:
- Keep!=No
clusters: null
cautions:
- The standard side was written by GPT-4o, then checked by people.
- The texts are encyclopedia entries, not everyday speech.
