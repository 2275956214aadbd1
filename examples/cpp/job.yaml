name: spirals
command: [build/spirals]
workers: {max: 2}
