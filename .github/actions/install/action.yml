name: Install dynorig
description: Builds .venv, and puts dynorig and the pinned Pulumi CLI on PATH.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - shell: bash
      run: |
        make venv
        .venv/bin/python -c 'from dynorig.tools.installers import pulumi_bin; print(pulumi_bin(lambda _: None))' >>"$GITHUB_PATH"
        echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
