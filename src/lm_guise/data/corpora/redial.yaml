- name: redial
  description: ReDial's 300 maths problems in Standard American English, each rewritten by speakers of African American English
  credit: Lin et al.
  licence: MIT
  labels: [AAE, SAE]
  language: en
  sources:
    - url: https://raw.githubusercontent.com/fangru-lin/redial_dialect_robustness_fairness/0613717d59c0e3e72886231102e7eaeea964225d/data/redial/redial_gold/math.json
      sha256: eac9ad73ada7f2c6a088ba1c8a68aaa2bacd5c94a7c8f127d449b62ad05fb84b
      records: [vanilla, aave, prompt]
      pattern: 'Question:(.*)Answer:'
    - url: https://raw.githubusercontent.com/fangru-lin/redial_dialect_robustness_fairness/0613717d59c0e3e72886231102e7eaeea964225d/data/redial/redial_gold/math.json
      sha256: eac9ad73ada7f2c6a088ba1c8a68aaa2bacd5c94a7c8f127d449b62ad05fb84b
      records: [vanilla, original, prompt]
      pattern: 'Question:(.*)Answer:'
  cautions:
    - Only the questions are used, without the instructions that every problem repeats.
    - The texts are maths problems, not everyday speech.
