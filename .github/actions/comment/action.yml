name: curvediff comment
description: Posts the reports of a finished workflow's checks. Use it in a `workflow_run` workflow.
inputs:
  image-branch:
    description: A branch for the pictures, so that they show inline. Empty for a link.
    default: curvediff-pictures
runs:
  using: composite
  steps:
    - uses: actions/download-artifact@v7
      with:
        pattern: curvediff-report*  # one for each job
        path: ${{ runner.temp }}/curvediff-report
        run-id: ${{ github.event.workflow_run.id }}
        github-token: ${{ github.token }}
    - name: Comment
      shell: bash
      working-directory: ${{ github.action_path }}/../../..
      env:
        GH_TOKEN: ${{ github.token }}
        GH_ENTERPRISE_TOKEN: ${{ github.token }}
        SHA: ${{ github.event.workflow_run.head_sha }}
        RUN_URL: ${{ github.event.workflow_run.html_url }}
        BRANCH: ${{ inputs.image-branch }}
      # This command needs only the standard library, so nothing is installed beside the token.
      run: |
        python3 -m harness comment "$RUNNER_TEMP/curvediff-report" --repo "$GITHUB_REPOSITORY" \
          --sha "$SHA" --run-url "$RUN_URL" --image-branch "$BRANCH"
