# This runs a pull request's code, so it can write nothing. preview-comment.yml posts what it finds.
name: Preview

on: pull_request

permissions:
  contents: read

concurrency:
  group: preview-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  STACKS: ${{ vars.DYNORIG_PREVIEW_STACKS }}

jobs:
  offline:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # HEAD merges the pull request into its base, which is the first parent.
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: bash .github/scripts/preview.sh HEAD^1 "$RUNNER_TEMP/offline.md"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: preview-offline
          path: ${{ runner.temp }}/offline.md
          overwrite: true
          retention-days: 1

  # It reads the state with its read-only AWS role. A Pulumi Cloud token could write, so it gets none.
  live:
    if: >-
      vars.DYNORIG_PREVIEW_ROLE != '' && vars.PULUMI_BACKEND_URL != ''
      && github.event.pull_request.head.repo.full_name == github.repository
      && github.actor != 'dependabot[bot]'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.DYNORIG_PREVIEW_ROLE }}
          aws-region: ${{ vars.AWS_REGION || 'us-east-2' }}
      - run: bash .github/scripts/live-preview.sh "$RUNNER_TEMP/live.md"
        env:
          PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
          PULUMI_CONFIG_PASSPHRASE: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: preview-live
          path: ${{ runner.temp }}/live.md
          overwrite: true
          retention-days: 1
