"""Plain questions for chatLoss, where a run's own rows hold no plain conversation. They are model-written."""

PROMPTS = (
    "Why is the sky blue?",
    "Suggest a dinner that I can cook in twenty minutes.",
    "Write a short note thanking a neighbour for watering my plants.",
    "What is the difference between a virus and a bacterium?",
    "I can't get to sleep before midnight. What might help?",
    "Write a Python function that counts the vowels in a string.",
    "A train goes 180 km in two and a half hours. What is its average speed?",
    "Translate into French: The library opens at nine.",
    "Tell me a very short story about a lighthouse keeper.",
    "Explain compound interest to a ten-year-old.",
    "What should I pack for a rainy weekend of hiking?",
    "Make this more polite: Send me the file now.",
    "Why did the Roman Empire build so many roads?",
    "Give me three names for a small bakery.",
    "I had a bad day at work and feel like quitting.",
    "Is it better to rent or to buy a home?",
)
ANSWER_TOKENS = 64
