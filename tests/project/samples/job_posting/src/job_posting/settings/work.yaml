culture:
  description: Describe life at {company}. [[culture {company}]]
  expected_output: A paragraph
  agent: analyst
  async_execution: true

pay:
  description: Find a fair salary. [[pay]]
  expected_output: A range
  agent: recruiter
  async_execution: true

draft:
  description: Draft the posting. [[draft]]
  expected_output: A posting
  agent: writer
  context: [pay, culture]

polish:
  description: |
    Polish it. Answer as in {"title": "Baker"}. [[polish json]]
  expected_output: The final posting
  agent: writer
  context:
    - draft
  output_pydantic: Posting
