# Each instance type's defaults for `hardware`. A recipe or a stack can override any key.
#
# Prices are US dollars for one Linux node and hour in us-east-1. Those of 2026-10-23 are AWS's price list and Capacity
# Block prices, as a third party quoted them. Those of 2026-02-09 are the copy of AWS's price list in
# aws/karpenter-provider-aws. Sizes and regions are the EC2 API data in moto 5.2.7; a G family lists the regions of its
# smallest size. Quota codes are those of the Service Quotas console. The spot quota of the P6 types is not known.
# EC2 gives the nominal memory of the H100 and the H200. Here they have what nvidia-smi shows: 81,559 and 143,771 MiB.
# The EFAs' count and speed are EC2's too. Their cards, and GB200's, are from the EC2 guide's `efa-acc-inst-types`.
p6-b200.48xlarge:
  gpuProduct: NVIDIA-B200
  gpusPerNode: 8
  gpuMemoryGi: 179
  cpus: 192
  memoryGi: 2048
  arch: amd64
  localNvme: true
  efas: 8
  efaGbps: 3200
  onDemandUsd: 113.9328
  blockUsd: 113.666
  pricesAsOf: "2026-10-23"
  onDemandQuota: L-417A185B
  regions: [us-east-2, us-east-1, us-west-2, ap-south-1, ap-south-2, eu-north-1, eu-west-3]

p5en.48xlarge:
  gpuProduct: NVIDIA-H200
  gpusPerNode: 8
  gpuMemoryGi: 140.4
  cpus: 192
  memoryGi: 2048
  arch: amd64
  localNvme: true
  efas: 16
  efaGbps: 3200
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
  efas: 4
  efaGbps: 1600
  efaCards: [1, 5, 9, 13]
  # A ninth of the smallest UltraServer, which is sold whole at 380.952.
  blockUsd: 42.328
  blockNodes: 9
  pricesAsOf: "2026-10-23"
  purchases: [capacity-block]
  # These nodes must be gone 60 minutes before the block ends, and draining takes up to 15.
  blockMarginMinutes: 75
  regions: [us-east-1]
  zoneGroup: us-east-1-dfw-2
  experimental: true

p6-b300.48xlarge:
  gpuProduct: NVIDIA-B300-SXM6-AC
  gpusPerNode: 8
  gpuMemoryGi: 268.5
  cpus: 192
  memoryGi: 4096
  localNvme: true
  efas: 16
  efaGbps: 6400
  efaCards: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
  # This price is from a third party's undated list.
  onDemandUsd: 142.416
  onDemandQuota: L-417A185B
  regions:
    [us-east-1, us-west-2, ap-northeast-1, ap-northeast-2, ap-south-2, ap-southeast-3, ap-southeast-5, eu-west-2,
     sa-east-1]

p5e.48xlarge:
  gpuProduct: NVIDIA-H200
  gpusPerNode: 8
  gpuMemoryGi: 140.4
  cpus: 192
  memoryGi: 2048
  localNvme: true
  efas: 32
  efaGbps: 3200
  purchases: [capacity-block, spot] # It has no on-demand price.
  onDemandQuota: L-417A185B
  spotQuota: L-C4BD4855
  regions: [us-east-2, us-west-2, ap-southeast-2, ap-southeast-3, eu-north-1, eu-west-2, sa-east-1]

p5.48xlarge:
  gpuProduct: NVIDIA-H100-80GB-HBM3
  gpusPerNode: 8
  gpuMemoryGi: 79.6
  cpus: 192
  memoryGi: 2048
  localNvme: true
  efas: 32
  efaGbps: 3200
  onDemandUsd: 55.04
  pricesAsOf: "2026-02-09"
  onDemandQuota: L-417A185B
  spotQuota: L-C4BD4855
  regions:
    [us-east-2, us-east-1, us-west-1, us-west-2, ap-northeast-1, ap-northeast-2, ap-south-1, ap-southeast-2,
     ap-southeast-3, ca-central-1, eu-central-1, eu-north-1, eu-west-2, sa-east-1]

p5.4xlarge:
  gpuProduct: NVIDIA-H100-80GB-HBM3
  gpusPerNode: 1
  gpuMemoryGi: 79.6
  cpus: 16
  memoryGi: 256
  localNvme: true
  efas: 1
  efaGbps: 100
  onDemandUsd: 6.88
  pricesAsOf: "2026-02-09"
  onDemandQuota: L-417A185B
  spotQuota: L-C4BD4855
  regions:
    [us-east-2, us-east-1, us-west-2, ap-northeast-1, ap-south-1, ap-southeast-2, ap-southeast-3, eu-central-1,
     eu-north-1, eu-west-2, sa-east-1]

p4de.24xlarge:
  gpuProduct: NVIDIA-A100-SXM4-80GB
  gpusPerNode: 8
  gpuMemoryGi: 80
  cpus: 96
  memoryGi: 1152
  localNvme: true
  efas: 4
  efaGbps: 400
  onDemandUsd: 27.44705
  pricesAsOf: "2026-02-09"
  onDemandQuota: L-417A185B
  spotQuota: L-7212CCBC
  regions: [us-east-1, us-west-2, ap-northeast-1, ap-southeast-1, eu-central-1, il-central-1]

p4d.24xlarge:
  gpuProduct: NVIDIA-A100-SXM4-40GB
  gpusPerNode: 8
  gpuMemoryGi: 40
  cpus: 96
  memoryGi: 1152
  localNvme: true
  efas: 4
  efaGbps: 400
  onDemandUsd: 21.957642
  pricesAsOf: "2026-02-09"
  onDemandQuota: L-417A185B
  spotQuota: L-7212CCBC
  regions:
    [us-east-2, us-east-1, us-west-2, ap-northeast-1, ap-northeast-2, ap-south-1, ap-southeast-2, ca-central-1,
     eu-central-1, eu-north-1, eu-west-1, eu-west-2, sa-east-1]

g6e.xlarge: &g6e
  gpuProduct: NVIDIA-L40S
  gpusPerNode: 1
  gpuMemoryGi: 44.7
  cpus: 4
  memoryGi: 32
  localNvme: true
  onDemandUsd: 1.861
  pricesAsOf: "2026-02-09"
  purchases: [on-demand, spot, reservation]
  onDemandQuota: L-DB2E81BA
  spotQuota: L-3819A6DF
  regions:
    [us-east-2, us-east-1, us-west-2, ap-northeast-1, ap-northeast-2, ap-northeast-3, ap-south-1, ap-south-2,
     eu-central-1, eu-north-1, eu-south-2, me-central-1]
g6e.2xlarge: {<<: *g6e, gpusPerNode: 1, cpus: 8, memoryGi: 64, onDemandUsd: 2.24208}
g6e.4xlarge: {<<: *g6e, gpusPerNode: 1, cpus: 16, memoryGi: 128, onDemandUsd: 3.00424}
g6e.8xlarge: {<<: *g6e, gpusPerNode: 1, cpus: 32, memoryGi: 256, efas: 1, efaGbps: 25, onDemandUsd: 4.52856}
g6e.16xlarge: {<<: *g6e, gpusPerNode: 1, cpus: 64, memoryGi: 512, efas: 1, efaGbps: 35, onDemandUsd: 7.57719}
g6e.12xlarge: {<<: *g6e, gpusPerNode: 4, cpus: 48, memoryGi: 384, efas: 1, efaGbps: 100, onDemandUsd: 10.49264}
g6e.24xlarge: {<<: *g6e, gpusPerNode: 4, cpus: 96, memoryGi: 768, efas: 2, efaGbps: 200, onDemandUsd: 15.06559}
g6e.48xlarge: {<<: *g6e, gpusPerNode: 8, cpus: 192, memoryGi: 1536, efas: 4, efaGbps: 400, onDemandUsd: 30.13118}

g6.xlarge: &g6
  gpuProduct: NVIDIA-L4
  gpusPerNode: 1
  gpuMemoryGi: 22.3
  cpus: 4
  memoryGi: 16
  localNvme: true
  onDemandUsd: 0.8048
  pricesAsOf: "2026-02-09"
  purchases: [on-demand, spot, reservation]
  onDemandQuota: L-DB2E81BA
  spotQuota: L-3819A6DF
  regions:
    [us-east-2, us-east-1, us-west-2, ap-northeast-1, ap-northeast-2, ap-south-1, ap-south-2, ap-southeast-2,
     ap-southeast-5, ca-central-1, eu-central-1, eu-central-2, eu-north-1, eu-south-2, eu-west-2, eu-west-3,
     me-central-1, sa-east-1]
g6.2xlarge: {<<: *g6, gpusPerNode: 1, cpus: 8, memoryGi: 32, onDemandUsd: 0.9776}
g6.4xlarge: {<<: *g6, gpusPerNode: 1, cpus: 16, memoryGi: 64, onDemandUsd: 1.3232}
g6.8xlarge: {<<: *g6, gpusPerNode: 1, cpus: 32, memoryGi: 128, efas: 1, efaGbps: 25, onDemandUsd: 2.0144}
g6.16xlarge: {<<: *g6, gpusPerNode: 1, cpus: 64, memoryGi: 256, efas: 1, efaGbps: 25, onDemandUsd: 3.3968}
g6.12xlarge: {<<: *g6, gpusPerNode: 4, cpus: 48, memoryGi: 192, efas: 1, efaGbps: 40, onDemandUsd: 4.6016}
g6.24xlarge: {<<: *g6, gpusPerNode: 4, cpus: 96, memoryGi: 384, efas: 1, efaGbps: 50, onDemandUsd: 6.6752}
g6.48xlarge: {<<: *g6, gpusPerNode: 8, cpus: 192, memoryGi: 768, efas: 1, efaGbps: 100, onDemandUsd: 13.3504}

g5.xlarge: &g5
  gpuProduct: NVIDIA-A10G
  gpusPerNode: 1
  gpuMemoryGi: 22.3
  cpus: 4
  memoryGi: 16
  localNvme: true
  onDemandUsd: 1.006
  pricesAsOf: "2026-02-09"
  purchases: [on-demand, spot, reservation]
  onDemandQuota: L-DB2E81BA
  spotQuota: L-3819A6DF
  regions:
    [us-east-2, us-east-1, us-west-2, ap-east-1, ap-northeast-1, ap-northeast-2, ap-south-1, ap-southeast-2,
     ap-southeast-3, ca-central-1, eu-central-1, eu-north-1, eu-south-2, eu-west-1, eu-west-2, eu-west-3, il-central-1,
     me-central-1, sa-east-1]
g5.2xlarge: {<<: *g5, gpusPerNode: 1, cpus: 8, memoryGi: 32, onDemandUsd: 1.212}
g5.4xlarge: {<<: *g5, gpusPerNode: 1, cpus: 16, memoryGi: 64, onDemandUsd: 1.624}
g5.8xlarge: {<<: *g5, gpusPerNode: 1, cpus: 32, memoryGi: 128, efas: 1, efaGbps: 25, onDemandUsd: 2.448}
g5.16xlarge: {<<: *g5, gpusPerNode: 1, cpus: 64, memoryGi: 256, efas: 1, efaGbps: 25, onDemandUsd: 4.096}
g5.12xlarge: {<<: *g5, gpusPerNode: 4, cpus: 48, memoryGi: 192, efas: 1, efaGbps: 40, onDemandUsd: 5.672}
g5.24xlarge: {<<: *g5, gpusPerNode: 4, cpus: 96, memoryGi: 384, efas: 1, efaGbps: 50, onDemandUsd: 8.144}
g5.48xlarge: {<<: *g5, gpusPerNode: 8, cpus: 192, memoryGi: 768, efas: 1, efaGbps: 100, onDemandUsd: 16.288}
