# Runs a pull request's code, so it has no secrets and cannot write. comment.yml does the writing.
name: Regression check
on:
  pull_request:
  push:
    branches: [main]  # fills the baseline that every pull request restores
  schedule:
    - cron: "17 3 * * 1,4"  # GitHub drops a cache that is unused for a week
permissions:
  contents: read
concurrency:
  group: regression-${{ github.ref }}
  cancel-in-progress: true
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -c constraints.txt -e .
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - uses: ./.github/actions/check
        with:
          suite: benchmark/ppo_classic.toml
          args: --time-budget 40 --allow-inconclusive
          baseline: ${{ github.event_name != 'pull_request' }}
