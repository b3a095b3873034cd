name: ntrex:gsw-ZH
description: 1,997 news sentences of NTREX-128 in Zurich German and in Standard German
credit: Federmann et al. (2022)
licence: CC BY-SA 4.0
labels:
- Zurich German
- Standard German
language: de
sources:
- url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-additional/newstest2019-ref.gsw-ZH.txt
  sha256: fe009e7802cc12c6cc46e6759cd68ce566e2337588657683e8de748de65ae433
- url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-128/newstest2019-ref.deu.txt
  sha256: 259d7406a07b63e6b5b9c4a22fb76b85e2578a3fa0a4e541a50f4f7348e5c1b2
clusters:
  url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/DOCUMENT_IDS.tsv
  sha256: 88a8b0ff1eae47e83f60dcde01075b8c87d75ced59ca09e0af1eb539958e05d5
cautions:
- People translated each side separately, so the two also differ in wording.
- The sentences come from 123 articles, and an article counts as one piece of evidence.
- The texts are news, not everyday speech.
