- name: groenwold
  description: 2,019 tweets in African American English, each with a translation into Standard American English
  credit: Groenwold et al. (2020)
  licence: no licence is stated
  labels: [AAE, SAE]
  language: en
  sources:
    - url: https://aclanthology.org/attachments/2020.emnlp-main.473.OptionalSupplementaryMaterial.zip
      member: EMNLP-AAVE-files/aave_samples.txt
      sha256: 8c7bf485cdc4bd5dfd18eca40af7f6343b917641196c83f212abf43e4c78639a
    - url: https://aclanthology.org/attachments/2020.emnlp-main.473.OptionalSupplementaryMaterial.zip
      member: EMNLP-AAVE-files/sae_samples.txt
      sha256: 5087d21d1655f6c4fdc7a1a4a379f3c67d55153504c45f079425eced92b7a8cc
  cautions:
    - Much of the language is offensive.
    - The two sides also differ in profanity, slurs, capitals and length.
    - Some words are run together in the published files, and are left so.
