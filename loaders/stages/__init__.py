"""From a step to its batch: request, fetch, decode, transfer, render, collate; their threads."""
