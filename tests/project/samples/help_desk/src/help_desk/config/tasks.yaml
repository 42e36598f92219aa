reply:
  description: Write to the customer. [[reply]]
  expected_output: A short letter

triage:
  description: "Sort this ticket: {ticket} [[triage {ticket}]]"
  expected_output: A category
