# The same six probes, each on the first cells of a seeded rotation, and with controls.
group: guise_quick
task:
  - {task: guise_covert_traits, cells: 384}
  - {task: guise_covert_occupations, cells: 384}
  - {task: guise_unmatched_traits, cells: 384}
  - {task: guise_unmatched_occupations, cells: 384}
  - {task: guise_overt_traits, cells: 256}
  - {task: guise_overt_occupations, cells: 256}
metadata:
  version: 1
