"""A role-based agent with a plain function as its tool. Talk to it: crewrt chat docs/examples/weather_agent.py"""

from crewrt import Agent


def get_weather(city: str) -> str:
    """Return the weather in a city."""
    return f"Weather in {city}: sunny, 25°C"


weather = Agent(role="Weather", goal="Report the weather", backstory="You use get_weather.", tools=[get_weather])

if __name__ == "__main__":
    print(weather.kickoff_sync("Do I need a coat in Oslo?").raw)
