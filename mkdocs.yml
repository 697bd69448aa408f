# `python run.py docs` builds the manual into build/site.
site_name: nuvec
site_description: Arrays, gradients and compiled training steps in pure Python, accelerated by Numba
site_dir: build/site
use_directory_urls: false  # so that it also opens from a folder, with no server
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
exclude_docs: |
  /site/*.py
  /tutorials/*.py
  /examples/llama/__init__.py
  __pycache__/
hooks: [docs/site/reference.py, docs/site/hooks.py]
extra_css: [site/style.css]

theme:
  name: material
  font: false  # nothing comes from another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/reference.py]
            docstring_style: null
            filters: []
            members_order: alphabetical
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - getting-started.md
      - coming-from.md
  - Tutorials:
      - tutorials/1-arrays.ipynb
      - tutorials/2-training.ipynb
      - tutorials/3-compile.ipynb
      - tutorials/4-ode.ipynb
      - tutorials/5-backward.ipynb
      - tutorials/6-gpt2.ipynb
      - tutorials/7-numba.ipynb
  - Topics:
      - Arrays:
          - arrays.md
          - dtypes.md
          - random.md
          - linalg.md
          - sparse.md
          - special.md
          - standard.md
      - Transforms:
          - trees.md
          - transforms.md
          - compile.md
          - profiling.md
          - kernels.md
      - Models:
          - training.md
          - layers.md
          - attention.md
          - language-models.md
          - autograd.md
          - files.md
          - onnx.md
          - science.md
          - optimize.md
      - Hardware:
          - gpu.md
          - distributed.md
          - performance.md
          - limits.md
      - Numbers:
          - promise.md
          - accuracy.md
  - Examples:
      - examples/hare_and_lynx.py
      - examples/pharmacokinetics.py
      - examples/eight_schools.py
      - examples/ensemble.py
      - examples/data_parallel.py
      - examples/gpt2.py
      - Chat:
          - examples/chat.py
          - examples/llama/model.py
          - examples/llama/generation.py
          - examples/llama/loading.py
          - examples/llama/configs.py
          - examples/llama/text.py
      - examples/resnet.py
      - examples/minilm.py
      - examples/vit.py
      - examples/whisper.py
  - Reference:
      - api.md
      - reference/array.md
      - reference/dtypes.md
      - reference/creation.md
      - reference/elementwise.md
      - reference/reductions.md
      - reference/sorting.md
      - reference/shapes.md
      - reference/products.md
      - reference/runtime.md
      - reference/transforms.md
      - reference/files.md
      - reference/tree.md
      - reference/random.md
      - reference/linalg.md
      - reference/fft.md
      - reference/sparse.md
      - reference/optimize.md
      - reference/special.md
      - reference/stats.md
      - reference/debug.md
      - reference/nn.md
      - reference/init.md
      - reference/losses.md
      - reference/optim.md
      - reference/autograd.md
      - reference/net.md
      - reference/distributed.md
  - Internals:
      - architecture.md
      - fuzzing.md
      - releasing.md
      - graph-format.md
