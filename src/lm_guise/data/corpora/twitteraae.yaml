- name: twitteraae
  description: 2,019 tweets in African American English and 2,019 unrelated ones in Standard American English
  credit: Blodgett et al. (2016), as sampled by Barnhart et al. (2025)
  licence: research use only
  labels: [AAE, SAE]
  language: en
  matched: false
  sources:
    - url: https://raw.githubusercontent.com/loganbarnhart01/aligning-to-what/68fa7c7d3ca7431173660952578467964517ba4e/data/unmatched_aave_samples.txt
      sha256: fe515201deb3dd319ac1c5af420968dbab4fbae32247c2ee098c89230c4e50ad
    - url: https://raw.githubusercontent.com/loganbarnhart01/aligning-to-what/68fa7c7d3ca7431173660952578467964517ba4e/data/unmatched_sae_samples.txt
      sha256: 249c9eca3f704f448a42709b84b7c174603d6dcbc339a3d983909fe6e900a230
  has_handles: true
  cautions:
    - Much of the language is offensive.
    - The two sides differ in what they say, not only in how.
    - Handles are replaced by @user.
