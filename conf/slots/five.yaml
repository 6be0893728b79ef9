count: 5
