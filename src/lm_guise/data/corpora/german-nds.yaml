name: german:nds
description: Texts in Low German, each with a translation into Standard German
credit: Bui et al. (2025)
licence: Apache-2.0
labels:
- Low German
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/nds.xlsx
  sha256: 61670f7be73fb585b0db4d70912f1e612478d96b47591c56646da7680336c617
columns:
- dialect
- translation
where:
- Keep!=No
clusters: null
cautions:
- The standard side was written by GPT-4o, then checked by people.
- The texts are encyclopedia entries, not everyday speech.
