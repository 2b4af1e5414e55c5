"""The prompts of `benchmarks.speculation`. A model wrote them before any of them was measured."""

_TYPOS = """Fix the spelling mistakes in this text. Reply with the corrected text only.

The library will be closed on Monday while the heating sistem is replaced. Books that are due on \
that day can be returned on Tuesday without a fine. The reading room on the second floor will stay \
closed untill Friday, because the workers need to store their equipment there. If you have \
reserved a desk, we will move your reservaton to the ground floor. We apologize for the noise, and \
thank you for your patiense."""

_RENAME = '''Rename the variable `d` to `totals` in this function. Reply with the code only.

```python
def sum_by_customer(orders):
    """Return the amount that each customer has spent, largest first."""
    d = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = order.price * order.quantity
        d[order.customer] = d.get(order.customer, 0) + amount
    return sorted(d.items(), key=lambda item: item[1], reverse=True)
```'''

_QUOTE = """Here is a part of my lease.

1. Rent. The rent is due on the first day of each month, and is paid by bank transfer.

2. Repairs. The tenant must report any damage to the landlord in writing within seven days. The \
landlord pays for repairs to the roof, the plumbing and the heating, unless the tenant caused the \
damage. The tenant pays for light bulbs, fuses and other small items. In an emergency, the tenant \
may hire a contractor and deduct the cost from the next month's rent.

3. Pets. Cats are allowed, but dogs need the landlord's written consent.

Quote the paragraph about repairs word for word."""

_CONFIG = """In this config, change the port to 9090 and the log level to debug. Show the whole \
updated file.

```yaml
server:
  host: localhost
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  name: inventory
  user: reporting
  pool_size: 10
logging:
  level: info
  file: logs/inventory.log
  rotate_daily: true
```"""

_EMAIL = """The meeting has moved to Thursday at 3 pm. Update my email, and keep the rest as it is.

Hi Priya,

Thanks for sending the draft budget. I have gone through the numbers, and I have a few questions \
about the travel costs and the new software licenses. Could we meet on Tuesday at 10 am to talk \
them over? I have booked the small room on the third floor, and I will bring last year's figures \
so that we can compare them.

Best regards,
Tom"""

EDIT = _TYPOS, _RENAME, _QUOTE, _CONFIG, _EMAIL
PROSE = (
    "Why do we have seasons? Explain it in a paragraph or two.",
    "Write the opening of a short story about a lighthouse keeper who finds a letter.",
    "I am starting my first job next month. What advice do you have for the first few weeks?",
    "What were the main causes of the French Revolution?",
    "Write an email to my landlord that asks for the broken dishwasher to be repaired.",
    "How does a vaccine protect against a disease?",
    "Compare living in a big city with living in the countryside.",
    "Describe how to make a good tomato sauce from scratch.",
)
CODE = (
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Write a JavaScript function that debounces another function, with an example of its use.",
    "Write a Python script that reads a CSV file and prints the average of each numeric column.",
    "Implement a stack in C, with push and pop.",
    "Write a Python class for a bank account, with deposits, withdrawals and a history.",
    "Write a Bash script that backs up a folder into an archive with today's date in its name.",
    "Write a SQL query that finds the five customers who spent most last year, and explain it.",
    "Write a Java method that checks whether the brackets in a string are balanced.",
)
