site_name: tf_energy
site_description: Monotone lattices, restricted Boltzmann machines and AdaNet on Keras 3

theme:
  name: readthedocs
  highlightjs: false

validation:
  anchors: warn
  nav:
    omitted_files: warn

exclude_docs: "*.py"

markdown_extensions: [fenced_code, tables]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true
            separate_signature: true
            docstring_options:
              # Arguments are described once, where they are not obvious.
              warn_unknown_params: false
              warn_missing_types: false

nav:
  - Home: index.md
  - tables.md
  - Lattices:
      - lattice/estimators.md
      - lattice/quantiles.md
      - lattice/premade.md
      - lattice/layers.md
      - lattice/constraints.md
      - lattice/backends.md
      - lattice/certificates.md
      - lattice/explanations.md
      - lattice/canned.md
      - lattice/moving.md
  - RBMs:
      - rbm/README.md
      - rbm/units.md
      - rbm/models.md
      - rbm/training.md
      - rbm/likelihood.md
      - rbm/mixing.md
      - rbm/sequences.md
      - rbm/interop.md
      - rbm/files.md
      - rbm/from_julia.md
  - AdaNet:
      - adanet/automl.md
      - adanet/search.md
      - adanet/extending.md
      - adanet/moving.md
  - Production:
      - estimator.md
      - serving.md
      - lattice/exports.md
      - formats.md
  - Benchmarks:
      - benchmarks/README.md
      - benchmarks/lattice_models.md
      - benchmarks/lattice_layers.md
      - benchmarks/accuracy.md
      - benchmarks/rbm.md
      - benchmarks/rbm_families.md
      - benchmarks/automl.md
      - benchmarks/adanet.md
      - benchmarks/workers.md
      - benchmarks/interfaces.md
  - API reference:
      - reference/lattice.md
      - reference/rbm.md
      - reference/adanet.md
      - reference/estimator.md
      - reference/serving.md
  - architecture.md
