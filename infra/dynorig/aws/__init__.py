"""Everything that is specific to AWS: offline rules, the EKS site, and what the CLI does through boto3."""
