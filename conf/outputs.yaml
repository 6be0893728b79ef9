hydra:
  output_subdir: ${config_folder:${hydra.runtime.output_dir}}
  run:
    dir: ${run_folder:${resume},outputs/${now:%Y-%m-%d_%H-%M-%S}_${token:}}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${token:}
    subdir: ${hydra.job.num}
  job_logging:
    handlers:
      console:
        formatter: bare
    formatters:
      bare:
        format: "%(message)s"
