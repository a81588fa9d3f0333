name: policy_value
