analyst: &staff
  role: Culture Analyst
  goal: Hire well for {company}
  backstory: You have read a thousand job postings.
  allow_delegation: false

recruiter:
  <<: *staff
  role: Recruiter
  tools:
    - salary_survey

writer:
  <<: *staff
  role: Writer
  llm: careful_llm  # a method of the class
