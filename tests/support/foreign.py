"""Files as finetrainers writes them."""

import torch

LAYOUTS = {
    "0.0.1": "{kind}s/{kind}s-0-{number}.pt",
    "0.2.0": "{kind}-0-{number}.pt",
    "mid-2025": "finetrainers-precomputed-data/{kind}-{number}.pt",
}


def precompute(root, layout, count, length=lambda _: 6, shape=(8, 3, 4, 4)):
    """Returns each sample's two dicts, merged."""
    random, samples = torch.Generator().manual_seed(0), []
    text, mask = (
        ("prompt_embeds", "prompt_attention_mask")
        if layout == "0.0.1"
        else ("encoder_hidden_states", "encoder_attention_mask")
    )
    for number in range(count):
        latent = {"latents": torch.randn(1, *shape, generator=random).bfloat16(), "num_frames": 3, "height": 4 + number}
        latent |= {"latents_mean": torch.arange(4.0), "latents_std": torch.ones(4) * 2}
        condition = {text: torch.randn(1, length(number), 5, generator=random), "unused": None}
        condition |= {mask: (torch.arange(length(number)) < 3)[None], "pooled_projections": torch.full((1, 5), number)}
        for kind, content in (("latent", latent), ("condition", condition)):
            path = root / LAYOUTS[layout].format(kind=kind, number=number)
            path.parent.mkdir(exist_ok=True, parents=True)
            torch.save(content, path)
        samples.append(latent | condition | {"text": condition[text]})
    return samples
