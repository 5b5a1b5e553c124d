name: curvediff check
description: Runs a suite before and after a change, and fails if the agent learns worse.
inputs:
  suite:
    description: The suite file.
    required: true
  base:
    description: The version to compare with. A pull request is checked out merged into its base.
    default: HEAD^1
  args:
    description: More flags for `curvediff check`, split at spaces.
    default: ""
runs:
  using: composite
  steps:
    - name: Install curvediff, unless it is there
      shell: bash
      run: command -v curvediff || python -m pip install "$GITHUB_ACTION_PATH/../../.."
    - name: Fetch the history and tags that a shallow checkout lacks
      shell: bash
      run: |
        if [ "$(git rev-parse --is-shallow-repository)" = true ]; then
          git fetch --quiet --unshallow --tags origin "$GITHUB_SHA"
        fi
    - uses: actions/cache/restore@v4
      with:
        path: .curvediff
        key: curvediff-${{ inputs.suite }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: curvediff-${{ inputs.suite }}-
    - name: Check
      shell: bash
      env:
        SUITE: ${{ inputs.suite }}
        BASE: ${{ inputs.base }}
        ARGS: ${{ inputs.args }}
      run: |
        read -ra flags <<< "$ARGS"
        curvediff check "$SUITE" --base "$BASE" --out "$RUNNER_TEMP/curvediff-report" \
          --summary "$GITHUB_STEP_SUMMARY" "${flags[@]}"
    - uses: actions/cache/save@v4
      if: always()
      with:
        path: .curvediff
        key: curvediff-${{ inputs.suite }}-${{ github.run_id }}-${{ github.run_attempt }}
    - uses: actions/upload-artifact@v4
      if: always()
      with:
        name: curvediff-report
        path: ${{ runner.temp }}/curvediff-report
        overwrite: true
