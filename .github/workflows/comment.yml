# Has a write token, so it runs only the default branch's code and reads the report as data.
name: Regression comment
on:
  workflow_run:
    workflows: [Regression check]
    types: [completed]
permissions:
  actions: read
  contents: write  # for the picture's branch; with `read` the comment links to it instead
  pull-requests: write
concurrency:
  group: regression-comment-${{ github.event.workflow_run.head_sha }}
jobs:
  comment:
    if: >-
      github.event.workflow_run.event == 'pull_request' &&
      github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/comment
