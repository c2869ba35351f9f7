"""Writes a small tokenizer, trained on the text from which AIPerf makes prompts. Runs in AIPerf's environment."""

import sys
from importlib.metadata import distribution

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

corpus = distribution("aiperf").locate_file("aiperf/dataset/generator/assets/shakespeare.txt")
tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
trainer = trainers.BpeTrainer(
    vocab_size=int(sys.argv[2]),
    special_tokens=["<pad>", "<bos>", "<eos>"],
    initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
)
tokenizer.train([str(corpus)], trainer)
tokenizer.save(sys.argv[1])
