"""Whether a model's file can be had from the Hugging Face Hub, found without downloading it."""

from robostage.core.doctor.check import Check


def check_hub_file(subject: str, repository: str, file: str, otherwise: str) -> Check:
    """`otherwise` ends the remedy, and says how to do without the Hub."""
    import huggingface_hub as hub

    if isinstance(hub.try_to_load_from_cache(repository, file), str):
        return Check(subject, f"{repository} is in the cache")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=15)
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            remedy = f"If it is gated, accept its terms at https://huggingface.co/{repository} and set HF_TOKEN."
        else:
            remedy = "Check the network, any proxy, HF_ENDPOINT and HF_HUB_OFFLINE."
        cause = f"HTTP {status}" if status else type(error).__name__
        return Check(subject, f"{repository} is out of reach ({cause})", f"{remedy} {otherwise}")
    return Check(subject, f"{repository} can be downloaded")
