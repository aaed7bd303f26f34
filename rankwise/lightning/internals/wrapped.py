"""Every method of Lightning's that we wrap or replace. ``Patches`` refuses any other, and any other order.

Each names the files that wrap it, innermost first: the last one is entered first, and returns last.
"""

WRAPPED: dict[str, dict[str, str]] = {
    "Trainer": {"_run": "tuner", "_run_stage": "resume signals timings", "save_checkpoint": "replicas saving restarts"},
    "loops._FitLoop": {
        "run": "resume stopping signals",
        "reset": "resume",
        "setup_data": "loaders",
        "_load_combined_loader_states": "loaders global_batch",
        "on_run_start": "resume stopping",
        "on_advance_start": "progress resume stopping",
        "on_advance_end": "progress replicas stopping signals",
    },
    "loops._TrainingEpochLoop": {
        "reset": "resume",
        "on_run_start": "resume",
        "advance": "loaders global_batch progress",
        "on_advance_end": "progress signals",
        "_should_check_val_fx": "global_batch stopping resume",
        "_broadcast_sigterm_tensor": "signals",
    },
    "loops.optimization._AutomaticOptimization": {"run": "losses"},
    "loops._EvaluationLoop": {
        "run": "progress stopping validation signals",
        "setup_data": "loaders validation",
        "reset": "loaders resume",
        "_evaluation_step": "loaders validation signals",
        "_on_evaluation_end": "progress",
    },
    "loops._PredictionLoop": {
        "run": "signals",
        "setup_data": "loaders",
        "_predict_step": "prediction signals",
        "_get_batch_indices": "prediction",
        "_on_predict_epoch_end": "prediction",
    },
    "trainer.connectors.callback_connector._CallbackConnector": {"_attach_model_callbacks": "saving adapting"},
    "trainer.connectors.checkpoint_connector._CheckpointConnector": {
        "resume_start": "saving restarts ray_train",
        "dump_checkpoint": "resume",
        "_restore_modules_and_callbacks": "resume",
        "_parse_ckpt_path": "restarts",
        "_CheckpointConnector__max_ckpt_version_in_folder": "restarts",
    },
    "trainer.connectors.data_connector._DataConnector": {
        "_prepare_dataloader": "loaders",
        "_requires_distributed_sampler": "loaders",
    },
    "trainer.connectors.data_connector._DataLoaderSource": {"dataloader": "loaders"},
    "trainer.connectors.logger_connector._LoggerConnector": {
        "on_batch_start": "global_batch",
        "update_train_step_metrics": "stopping",
        "update_eval_step_metrics": "exchanges",
        "epoch_end_reached": "exchanges",
    },
    "trainer.connectors.logger_connector.result._ResultCollection": {"log": "sync monitors", "_get_cache": "sync"},
    "trainer.connectors.signal_connector._SignalConnector": {"register_signal_handlers": "signals"},
    "profilers.Profiler": {"profile": "exchanges"},
    "callbacks.Callback": {"on_train_epoch_end": "ray_train"},  # only on Ray's RayTrainReportCallback
    "LightningModule": {
        "log": "exchanges",
        "log_dict": "exchanges",
        "configure_optimizers": "optimizers",
        "load_state_dict": "averaging",
    },
    "callbacks.ModelCheckpoint": {"file_exists": "saving", "_link_checkpoint": "saving"},
    "callbacks.ModelSummary": {"_summary": "adapting"},
    "callbacks.Timer": {"_check_time_remaining": "stopping"},
    "callbacks.StochasticWeightAveraging": {"update_parameters": "averaging", "transfer_weights": "averaging"},
    "callbacks.WeightAveraging": dict.fromkeys(
        ("_swap_models", "_copy_average_to_current", "on_train_batch_end", "on_train_epoch_end", "on_load_checkpoint"),
        "averaging",
    ),
    "callbacks.weight_averaging.AveragedModel": {"update_parameters": "averaging"},
    # The only process-wide patches. Lightning reads these names from its modules, so no instance can carry them.
    "trainer.trainer": {"_AcceleratorConnector": "registration"},
    "trainer.connectors.data_connector": {"_is_dataloader_shuffled": "loaders"},  # on Lightning 2.5.0
}
