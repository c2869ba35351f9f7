name: Benchmark
run-name: Benchmark ${{ inputs.stack }}

on:
  workflow_dispatch:
    inputs:
      stack:
        description: A stack in stacks/. This rents GPUs.
        default: b200
        required: true
      set:
        description: "Overrides, separated by semicolons: benchmark.concurrency=[64, 192]; deadline=4h"

permissions:
  contents: read
  id-token: write

concurrency:
  group: benchmark-${{ inputs.stack }}
  cancel-in-progress: false

env:
  STACK: ${{ inputs.stack }}
  SETS: ${{ inputs.set }}
  PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
  PULUMI_ACCESS_TOKEN: ${{ secrets.PULUMI_ACCESS_TOKEN }}
  PULUMI_CONFIG_PASSPHRASE: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}

jobs:
  measure:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    outputs:
      down: ${{ steps.down.outcome }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: bash .github/scripts/dynorig.sh check
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.DYNORIG_BENCHMARK_ROLE }}
          aws-region: ${{ vars.AWS_REGION || 'us-east-2' }}
          role-duration-seconds: 21600
      - name: Run
        id: run
        timeout-minutes: 300 # The job's last hour is for the teardown.
        run: exec bash .github/scripts/dynorig.sh run --out results # With exec, a cancellation's Ctrl-C reaches dynorig.
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - name: Renew the credentials
        if: always() && steps.run.outcome != 'skipped'
        uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.DYNORIG_BENCHMARK_ROLE }}
          aws-region: ${{ vars.AWS_REGION || 'us-east-2' }}
          unset-current-credentials: true
      - name: Tear down
        id: down
        if: always() && steps.run.outcome != 'skipped'
        run: exec bash .github/scripts/down.sh
      - name: Report
        if: always() && hashFiles('results/result.json') != ''
        run: |
          dynorig report results/result.json --output results/report.html
          dynorig report results/result.json --output results/report.md
          cat results/report.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ github.run_attempt }}
          path: results
          if-no-files-found: ignore

  # GitHub ends a cancelled job within five minutes, and a runner can be lost. This job outlives both.
  tear-down:
    needs: measure
    if: always() && needs.measure.outputs.down != 'success' && needs.measure.outputs.down != 'skipped'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.DYNORIG_BENCHMARK_ROLE }}
          aws-region: ${{ vars.AWS_REGION || 'us-east-2' }}
          role-duration-seconds: 7200
      # If `down` finished with an error, the lock may be someone else's, so it is not cleared.
      - name: Clear the lost runner's lock
        if: needs.measure.result == 'cancelled' || needs.measure.outputs.down != 'failure'
        continue-on-error: true
        run: pulumi cancel --yes --stack="$STACK"
      - name: Tear down
        if: always()
        run: exec bash .github/scripts/down.sh
