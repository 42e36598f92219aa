from help_desk.crew import HelpDesk


def run():
    inputs = {"ticket": "late parcel"}
    return HelpDesk().crew().kickoff(inputs=inputs)
