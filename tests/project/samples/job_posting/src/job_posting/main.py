from job_posting.crew import JobPostingCrew


def run():
    inputs = {"company": "Bäckerei 北風"}
    return JobPostingCrew().crew().kickoff(inputs=inputs)
