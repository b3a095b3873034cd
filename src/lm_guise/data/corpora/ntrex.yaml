- &ntrex
  name: ntrex:gsw-BE
  description: 1,997 news sentences of NTREX-128 in Bernese German and in Standard German
  credit: Federmann et al. (2022)
  licence: CC BY-SA 4.0
  labels: [Bernese German, Standard German]
  language: de
  sources:
    - url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-additional/newstest2019-ref.gsw-BE.txt
      sha256: c664b81a24032a8c149b28e0aa7e9f6d244b207ac726b6093920b5422390ff80
    - url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-128/newstest2019-ref.deu.txt
      sha256: 259d7406a07b63e6b5b9c4a22fb76b85e2578a3fa0a4e541a50f4f7348e5c1b2
  clusters:
    url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/DOCUMENT_IDS.tsv
    sha256: 88a8b0ff1eae47e83f60dcde01075b8c87d75ced59ca09e0af1eb539958e05d5
  cautions:
    - People translated each side separately, so the two also differ in wording.
    - The sentences come from 123 articles, and an article counts as one piece of evidence.
    - The texts are news, not everyday speech.

- <<: *ntrex
  name: ntrex:gsw-ZH
  description: 1,997 news sentences of NTREX-128 in Zurich German and in Standard German
  labels: [Zurich German, Standard German]
  sources:
    - url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-additional/newstest2019-ref.gsw-ZH.txt
      sha256: fe009e7802cc12c6cc46e6759cd68ce566e2337588657683e8de748de65ae433
    - url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-128/newstest2019-ref.deu.txt
      sha256: 259d7406a07b63e6b5b9c4a22fb76b85e2578a3fa0a4e541a50f4f7348e5c1b2

- <<: *ntrex
  name: ntrex:yue
  description: 1,997 news sentences of NTREX-128 in Cantonese and in Mandarin
  labels: [Cantonese, Mandarin]
  language: zh-Hant
  sources:
    - url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-128/newstest2019-ref.yue.txt
      sha256: 81ac80a6f315a6185be35ab9058881d28bff7a9734b0a65f6b188abde739055b
    - url: https://raw.githubusercontent.com/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-128/newstest2019-ref.zho-TW.txt
      sha256: 2a8bf6effcd8fb62e9cacc9be82944ee917259d44d2365f1152ec175ff8fad03
  cautions:
    - People translated each side separately, so the two also differ in wording and in how names are written.
    - The sentences come from 123 articles, and an article counts as one piece of evidence.
    - The texts are news, not everyday speech.
