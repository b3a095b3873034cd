- &german
  name: german:als
  description: Texts in Alemannic, each with a translation into Standard German
  credit: Bui et al. (2025)
  licence: Apache-2.0
  labels: [Alemannic, Standard German]
  language: de
  sources:
    - url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/als.xlsx
      sha256: 47b175eb2de198aa27ae1a42de3a083a18f9985d33cd8715917b8e853531d1ea
  columns: [dialect, translation]
  where: [Keep!=No]
  cautions:
    - The standard side was written by GPT-4o, then checked by people.
    - The texts are encyclopedia entries, not everyday speech.

- <<: *german
  name: german:bar
  description: Texts in Bavarian, each with a translation into Standard German
  labels: [Bavarian, Standard German]
  sources:
    - url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/bar.xlsx
      sha256: 6afd4bc11de9053fe56c1e0ab6fc121c20ea48da31806db2052885809a8b848f

- <<: *german
  name: german:frr
  description: Texts in North Frisian, each with a translation into Standard German
  labels: [North Frisian, Standard German]
  sources:
    - url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/frr.xlsx
      sha256: b8f502799043e32e24f575d719c62b674b3057ab19045357fc564258b178366d

- <<: *german
  name: german:ksh
  description: Texts in Ripuarian, each with a translation into Standard German
  labels: [Ripuarian, Standard German]
  sources:
    - url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/ksh.xlsx
      sha256: 0eb4a3e39f743e73a09e6657528d38a4ec88730ea13767d9b02e49bf66dab75a

- <<: *german
  name: german:nds
  description: Texts in Low German, each with a translation into Standard German
  labels: [Low German, Standard German]
  sources:
    - url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/nds.xlsx
      sha256: 61670f7be73fb585b0db4d70912f1e612478d96b47591c56646da7680336c617

- <<: *german
  name: german:pfl
  description: Texts in Rhine Franconian, each with a translation into Standard German
  labels: [Rhine Franconian, Standard German]
  sources:
    - url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/pfl.xlsx
      sha256: 703d2095e21a1685c0edfaa6ca37bcf49f727a0193eeabf21e601f32a5489a48

- <<: *german
  name: german:stq
  description: Texts in Saterland Frisian, each with a translation into Standard German
  labels: [Saterland Frisian, Standard German]
  sources:
    - url: https://raw.githubusercontent.com/MinhDucBui/German-Dialect-Bias/fd58857f60f9451bdd148c39ff772274d8db73f6/data/annotated_data/stq.xlsx
      sha256: a53105a27ef13b20344fd0f5308c3d0f77ff9295bb846e6354fd6835babe4397
