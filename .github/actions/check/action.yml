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
    description: More flags for `curvediff check` or `curvediff audit`, split at spaces.
    default: ""
  strict:
    description: If true, a change that the suite did not exercise is inconclusive.
    default: "false"
  expect:
    description: With `same`, fail unless the change leaves the computation as it was.
    default: ""
  push:
    description: An address for `curvediff push`. Baselines go there, and every job pulls them.
    default: ""
  baseline:
    description: If true, store many seeds of this commit for later checks, and check nothing.
    default: "false"
  baseline-args:
    description: More flags for `curvediff baseline`, split at spaces.
    default: ""
  audit:
    description: If true, run `curvediff audit` on this commit in place of the check.
    default: "false"
  name:
    description: The report's title in the comment. By default the suite and the matrix's values.
    default: ""
runs:
  using: composite
  steps:
    - name: Install curvediff apart from the project's packages, unless it is there
      shell: bash
      env:
        ARGS: ${{ inputs.args }} ${{ inputs.baseline-args }}
        ADDRESS: ${{ inputs.push }}
      run: |
        if curvediff push --help >/dev/null 2>&1; then exit 0; fi
        home="$RUNNER_TEMP/curvediff"
        python=python3
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || python=/usr/bin/python3
        "$python" -m venv "$home/venv"
        case " $ARGS " in *" --track "*) extras=,wandb ;; *) extras="" ;; esac
        case "$ADDRESS" in s3:*) extras+=,s3 ;; gs:* | gcs:*) extras+=,gcs ;; esac
        core=$(cd "$GITHUB_ACTION_PATH/../../../core" && pwd)
        "$home/venv/bin/pip" install --quiet "$core${extras:+[${extras#,}]}"
        # Only the command goes on the PATH, so `python` stays the project's.
        mkdir -p "$home/bin"
        ln -sf "$home/venv/bin/curvediff" "$home/bin/curvediff"
        echo "$home/bin" >> "$GITHUB_PATH"
    - name: Fetch the history, tags and submodules' commits that a shallow checkout lacks
      if: inputs.audit != 'true'
      shell: bash
      env:
        BASE: ${{ inputs.base }}
      run: |
        if [ "$(git rev-parse --is-shallow-repository)" = true ]; then
          git fetch --quiet --unshallow --tags origin "$GITHUB_SHA"
        fi
        fetch_pinned() {
          git -C "$1" ls-tree -rz "$2" | while read -rd '' _ kind pinned path; do
            if [ "$kind" = commit ] && [ -e "$1/$path/.git" ]; then
              git -C "$1/$path" cat-file -e "$pinned" 2>/dev/null ||
                git -C "$1/$path" fetch --quiet origin "$pinned" </dev/null
              fetch_pinned "$1/$path" "$pinned"
            fi
          done
        }
        # For `main...` the last line is the merge base. If this fails, `check` says what it lacks.
        fetch_pinned . "$(git rev-parse "$BASE" | tail -n 1 | tr -d ^)" || true
    - name: Name this job's cache and report
      id: names
      shell: bash
      env:
        SUITE: ${{ inputs.suite }}
        MATRIX: ${{ toJSON(matrix) }}
        VARIANT: ${{ inputs.base }} ${{ inputs.args }} ${{ inputs.expect }} ${{ inputs.name }}${{ inputs.audit == 'true' && ' audit' || '' }}
        TITLE: ${{ inputs.name }}
      run: |
        hash() { printf '%s\n' "$@" | git hash-object --stdin | cut -c 1-12; }
        echo "runs=$(hash "$SUITE" "$MATRIX")" >> "$GITHUB_OUTPUT"
        echo "job=$(hash "$SUITE" "$MATRIX" "$VARIANT" "$GITHUB_JOB")" >> "$GITHUB_OUTPUT"
        values=$(tr -d '{}"' <<< "${MATRIX#null}" | tr -s ' \n' ' ')
        rm -rf "$RUNNER_TEMP/curvediff-report"
        mkdir "$RUNNER_TEMP/curvediff-report"
        echo "${TITLE:-$SUITE$values}" > "$RUNNER_TEMP/curvediff-report/title.txt"
    # Two caches, because a pull request's own would hide a newer baseline of the default branch.
    # Each holds what `push` writes: curves, with no checkpoints and no secrets.
    # The path is relative because it is part of a cache's identity, and an absolute one differs
    # between self-hosted runners.
    - uses: actions/cache/restore@v5
      if: inputs.baseline != 'true' && inputs.audit != 'true'
      with:
        path: .curvediff-runs
        key: curvediff-check-${{ steps.names.outputs.runs }}-${{ steps.names.outputs.job }}-
        restore-keys: curvediff-check-${{ steps.names.outputs.runs }}-
    - uses: actions/cache/restore@v5
      if: inputs.audit != 'true'
      with:
        path: .curvediff-runs
        key: curvediff-baseline-${{ steps.names.outputs.runs }}-${{ steps.names.outputs.job }}-
        restore-keys: curvediff-baseline-${{ steps.names.outputs.runs }}-
    - name: Pull
      if: inputs.audit != 'true'
      continue-on-error: true  # a fork has no credentials, and the first job finds no runs
      shell: bash
      env:
        ADDRESS: ${{ inputs.push }}
      run: |
        if [ -d .curvediff-runs ]; then
          curvediff pull .curvediff-runs || true
        fi
        rm -rf .curvediff-runs  # or it would count as untracked code
        if [ -n "$ADDRESS" ]; then curvediff pull "$ADDRESS" --baselines; fi
    # These three run the script. Their inputs hide no variable of the job's, and do not reach the runs.
    - name: Baseline
      if: inputs.baseline == 'true'
      shell: bash
      env:
        CURVEDIFF_INPUT_SUITE: ${{ inputs.suite }}
        CURVEDIFF_INPUT_ARGS: ${{ inputs.baseline-args }}
      run: |
        export -n "${!CURVEDIFF_INPUT_@}"
        read -rd '' -a curvediff_flags <<< "$CURVEDIFF_INPUT_ARGS" || true
        curvediff baseline "$CURVEDIFF_INPUT_SUITE" --ref HEAD "${curvediff_flags[@]}"
    - name: Audit
      if: inputs.audit == 'true'
      shell: bash
      env:
        CURVEDIFF_INPUT_SUITE: ${{ inputs.suite }}
        CURVEDIFF_INPUT_ARGS: ${{ inputs.args }}
      run: |
        export -n "${!CURVEDIFF_INPUT_@}"
        read -rd '' -a curvediff_flags <<< "$CURVEDIFF_INPUT_ARGS" || true
        curvediff audit "$CURVEDIFF_INPUT_SUITE" --out "$RUNNER_TEMP/curvediff-report" \
          --summary "$GITHUB_STEP_SUMMARY" "${curvediff_flags[@]}"
    - name: Check
      if: inputs.baseline != 'true' && inputs.audit != 'true'
      shell: bash
      env:
        CURVEDIFF_INPUT_SUITE: ${{ inputs.suite }}
        CURVEDIFF_INPUT_BASE: ${{ inputs.base }}
        CURVEDIFF_INPUT_ARGS: ${{ inputs.args }}
        CURVEDIFF_INPUT_STRICT: ${{ inputs.strict }}
        CURVEDIFF_INPUT_EXPECT: ${{ inputs.expect }}
      run: |
        export -n "${!CURVEDIFF_INPUT_@}"
        read -rd '' -a curvediff_flags <<< "$CURVEDIFF_INPUT_ARGS" || true
        case "${CURVEDIFF_INPUT_STRICT,,}" in "" | false) ;; *) curvediff_flags+=(--strict) ;; esac
        curvediff check "$CURVEDIFF_INPUT_SUITE" --base "$CURVEDIFF_INPUT_BASE" --base-suite \
          --out "$RUNNER_TEMP/curvediff-report" --summary "$GITHUB_STEP_SUMMARY" \
          ${CURVEDIFF_INPUT_EXPECT:+--expect "$CURVEDIFF_INPUT_EXPECT"} "${curvediff_flags[@]}"
    - uses: actions/upload-artifact@v6
      if: always() && inputs.baseline != 'true'
      continue-on-error: ${{ github.server_url != 'https://github.com' }}  # it may be refused there
      with:
        name: curvediff-report-${{ steps.names.outputs.job }}
        path: ${{ runner.temp }}/curvediff-report
        overwrite: true
    - name: Push
      if: inputs.baseline == 'true' && inputs.push != ''
      shell: bash
      env:
        ADDRESS: ${{ inputs.push }}
      run: |
        curvediff push "$ADDRESS"
    - name: Prune
      if: always() && inputs.audit != 'true'
      continue-on-error: true
      shell: bash
      env:
        BASELINE: ${{ inputs.baseline }}
      run: |
        rm -rf .curvediff-runs
        if [ -n "${CURVEDIFF_STORE:-}" ]; then exit 0; fi  # it outlives the job, and may be shared
        if [ "${BASELINE,,}" = true ]; then curvediff gc --yes --older-than 0 --include-history; fi
        curvediff push .curvediff-runs
    - uses: actions/cache/save@v5
      if: always() && inputs.audit != 'true'
      with:
        path: .curvediff-runs
        key: curvediff-${{ inputs.baseline == 'true' && 'baseline' || 'check' }}-${{ steps.names.outputs.runs }}-${{ steps.names.outputs.job }}-${{ github.run_id }}-${{ github.run_attempt }}
    - name: Remove the cache's folder from the workspace
      if: always()
      shell: bash
      run: rm -rf .curvediff-runs
