site_name: graphtap
site_description: Capture the graph of any PyTorch program by running it.
site_dir: build/site
use_directory_urls: false # so that the built pages open from disk, with no server
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from the network
extra_css: [tables.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/recording.md
      - guides/viewer.md
      - guides/analysis.md
      - guides/features.md
      - guides/patching.md
      - guides/compile.md
      - guides/serving.md
      - guides/training.md
      - guides/accelerators.md
      - guides/export.md
      - guides/control-flow.md
      - guides/decoders.md
      - guides/bundles.md
      - guides/extensions.md
      - guides/functions.md
      - guides/subclasses.md
      - guides/quantized.md
      - guides/backends.md
      - guides/frames.md
      - guides/migrating.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/guarantees.md
      - reference/robustness.md
      - reference/performance.md
      - reference/format.md
      - glossary.md
  - Internals:
      - internals/architecture.md
      - internals/walkthrough.md
      - internals/native.md
      - internals/kernels.md
      - internals/plan-cache.md
      - internals/cuda.md
      - internals/export.md
      - internals/bundles.md
