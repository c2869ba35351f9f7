"""AWS itself: names and prices, the pre-flight checks, and what the commands do through boto3."""
