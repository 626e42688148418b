"""The HTTP gateway: SGLang's and OpenAI's dialects."""
