"""The AWS components: a network, an EKS cluster, its node pools, its file system and the GPUs' deadline."""
