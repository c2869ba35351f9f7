# Peak rates of one GPU, for predictions. The key is a part of `hardware.gpuProduct`.
# They are NVIDIA's data-sheet values without sparsity, as its AIConfigurator project lists them in systems/*.yaml.
# B200's FP4 rate is twice its FP8 rate, as on GB200. `teraflops` is by the bits of an operand.
B300: {memoryGbPerSecond: 7750, teraflops: {16: 2250, 8: 4500, 4: 14000}}
GB200: {memoryGbPerSecond: 8000, teraflops: {16: 2500, 8: 5000, 4: 10000}}
B200: {memoryGbPerSecond: 8000, teraflops: {16: 2250, 8: 4500, 4: 9000}}
H200: {memoryGbPerSecond: 4800, teraflops: {16: 989, 8: 1978}}
H100-80GB-HBM3: {memoryGbPerSecond: 3350, teraflops: {16: 989, 8: 1978}}
A100-SXM4-80GB: {memoryGbPerSecond: 2039, teraflops: {16: 312}}
L40S: {memoryGbPerSecond: 864, teraflops: {16: 362, 8: 733}}
L4: {memoryGbPerSecond: 300, teraflops: {16: 121, 8: 242}}
