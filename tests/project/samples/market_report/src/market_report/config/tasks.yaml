research_task:
  description: >
    Research {topic}. The year is {year}. [[research {topic} {year}]]
  expected_output: >
    Ten bullet points about {topic}
  agent: researcher

risks_task:
  description: >
    List what could go wrong. [[risks]]
  expected_output: Three risks
  agent: reporting_analyst

reporting_task:
  description: >
    Expand the findings into a report. [[report]]
  expected_output: >
    Markdown without '```'
  agent: reporting_analyst
  markdown: true
