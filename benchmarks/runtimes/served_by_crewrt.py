import os

from crewrt import LLM, Agent

teller = Agent(name="Teller", instructions="You tell stories.", llm=LLM("openai/m", base_url=os.environ["MODEL_URL"]))
