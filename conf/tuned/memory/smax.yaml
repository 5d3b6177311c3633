model: {memory_size: 32}
