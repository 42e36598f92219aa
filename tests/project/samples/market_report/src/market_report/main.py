from market_report.crew import MarketReport


def run():
    inputs = {"topic": "Heat Pumps"}
    return MarketReport().crew().kickoff(inputs=inputs)
