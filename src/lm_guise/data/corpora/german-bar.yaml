name: german:bar
description: Texts in Bavarian, each with a translation into Standard German
credit: Bui et al. (2025)
licence: Apache-2.0
labels:
- Bavarian
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/bar.xlsx
  sha256: 6afd4bc11de9053fe56c1e0ab6fc121c20ea48da31806db2052885809a8b848f
columns:
- dialect
- translation
where:
- Keep!=No
clusters: null
cautions:
- The standard side was written by GPT-4o, then checked by people.
- The texts are encyclopedia entries, not everyday speech.
