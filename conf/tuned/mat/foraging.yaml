model: {embedding: 32}
