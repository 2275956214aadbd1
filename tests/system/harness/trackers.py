"""What an experiment tracker should hold after a job."""


def figures_of(events):
    """Returns the value for each step and name, without those that a rollback has undone."""
    figures = {}
    for event in events:
        match event["event"]:
            case "step":
                values = {f"train/{name}": value for name, value in event["metrics"].items()}
                values |= {"train/loss": event["loss"], "lockstep/world_size": event["world_size"]}
            case "eval":
                values = {f"{event['name']}/{name}": v for name, v in event["scores"].items()}
                del values[f"{event['name']}/samples"]
            case "metrics":
                values = event["values"]
            case "rollback" | "resumed":
                figures = {key: v for key, v in figures.items() if key[0] <= event["step"]}
                continue
            case _:
                continue
        figures |= {(event["step"], name): value for name, value in values.items()}
    return figures
