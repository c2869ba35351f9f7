# Each instance type's defaults for `hardware`. A recipe or a stack can override any key.
# Prices are US dollars for one Linux node and hour in us-east-1.
p6-b200.48xlarge:
  gpuProduct: NVIDIA-B200
  gpusPerNode: 8
  gpuMemoryGi: 179
  cpus: 192
  memoryGi: 2048
  arch: amd64
  localNvme: true
  onDemandUsd: 113.9328
  blockUsd: 113.666
  pricesAsOf: "2026-10-23"
  onDemandQuota: L-417A185B
  regions: [us-east-2, us-east-1, us-west-2, ap-south-1, ap-south-2, eu-north-1, eu-west-3]

p5en.48xlarge:
  gpuProduct: NVIDIA-H200
  gpusPerNode: 8
  gpuMemoryGi: 141
  cpus: 192
  memoryGi: 2048
  arch: amd64
  localNvme: true
  onDemandUsd: 63.296
  blockUsd: 63.158
  pricesAsOf: "2026-10-23"
  onDemandQuota: L-417A185B
  spotQuota: L-C4BD4855
  regions:
    [us-east-2, us-east-1, us-west-1, us-west-2, ap-northeast-1, ap-northeast-2, ap-south-1, ap-southeast-3,
     ca-central-1, eu-north-1, eu-south-2, me-central-1]

p6e-gb200.36xlarge:
  gpuProduct: NVIDIA-GB200
  gpusPerNode: 4
  gpuMemoryGi: 185
  cpus: 144
  memoryGi: 960
  arch: arm64
  localNvme: true
  # A ninth of the smallest UltraServer, which is sold whole at 380.952.
  blockUsd: 42.328
  pricesAsOf: "2026-10-23"
  purchases: [capacity-block]
  # These nodes must be gone 60 minutes before the block ends, and draining takes up to 15.
  blockMarginMinutes: 75
  regions: [us-east-1]
  zoneGroup: us-east-1-dfw-2
  experimental: true
