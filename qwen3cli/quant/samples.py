"""The texts that a conversion is calibrated on and checked with. They differ in subject, and both mix languages."""

CALIBRATION_CHAT = [
    {"role": "user", "content": "Why does bread rise? And write a Python function that scales a recipe."},
    {
        "role": "assistant",
        "content": '''Yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading builds a net of \
gluten, which traps the gas, so the dough swells. In the oven the bubbles grow once more before the crust sets.

Here is the function:

```python
def scale_recipe(ingredients: dict[str, float], servings: int, wanted: int) -> dict[str, float]:
    """Return the amounts needed for `wanted` servings."""
    if servings <= 0:
        raise ValueError("servings must be positive")
    return {name: round(grams * wanted / servings, 1) for name, grams in ingredients.items()}
```

1. **Weigh** everything, because cups vary.
2. Keep the salt near 2% of the flour: $m = 0.02 \\times 750 = 15$ g.''',
    },
    {"role": "user", "content": "请用中文总结一下。Et en français ? Also as JSON, please!"},
    {
        "role": "assistant",
        "content": """酵母分解面粉里的糖，产生二氧化碳，面筋把气体留住，所以面团会变大。

La levure produit du gaz, et le gluten le retient dans la pâte. Тесто поднимается из-за дрожжей. 🍞
La masa crece porque la levadura respira. Nach einer Stunde ist der Teig doppelt so groß. パンは酵母で膨らみます。
반죽이 부풀어 오릅니다. O pão fica macio. Maya hamuru kabartır.

{"cause": "yeast", "gas": "CO2", "hours": 1.5, "steps": ["mix", "rest", "bake"]}

Okay, let me check the numbers. If 4 people need 500 g, then 6 need 500 / 4 * 6 = 750 g. Wait, is that right? \
Yes: 125 g each. My grandmother never measured anything, though. "You'll know it when you touch it," she said in 1987, \
and she was usually right.""",
    },
]

CHECK_CHAT = [
    {"role": "user", "content": "How do lighthouses work, and how far away can a ship see one?"},
    {
        "role": "assistant",
        "content": """A lens gathers the light of one lamp into a narrow beam, and turns so that sailors see a \
pattern of flashes. Each tower has its own pattern, which is printed on the chart.

The curve of the Earth limits the range. From a height of h metres the horizon lies about \
3.57 * sqrt(h) kilometres away.

```sql
SELECT name, height FROM towers WHERE height > 40 ORDER BY height DESC;
```

灯塔越高，船就能在越远的地方看到它。Je höher der Turm, desto weiter reicht sein Licht.""",
    },
]
