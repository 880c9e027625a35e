"""One small job for each boosting library, behind the same calls. It never imports torch."""

import os
import signal
import sys

import lightgbm
import numpy as np
import xgboost

import wdcp.integrations.lightgbm
import wdcp.integrations.xgboost

_random = np.random.default_rng(0)
X = _random.normal(size=(1500, 8))
Y = np.sin(X[:, :4]).sum(axis=1) + _random.normal(size=len(X)) / 2
TRAIN, VALID = slice(1000), slice(1000, None)


class Crash(Exception):
    pass


def crash_at(round_):
    def hook(number, set_rate):
        if number == round_:
            raise Crash

    return hook


class XGBoost:
    """`hook(round, set_rate)` is called after each round. Without `url`, wdcp plays no part."""

    name, suffix, metric = "xgboost", ".ubj", "valid-rmse"

    class Callback(xgboost.callback.TrainingCallback):
        def __init__(self, hook):
            self.hook = hook

        def after_iteration(self, model, epoch, evals_log):
            return self.hook(epoch, lambda rate: model.set_param("eta", rate))

    @classmethod
    def train(cls, total, hook=None, *, params=(), patience=None, initial=None, extra=(), **more):
        history, valid = {}, more.pop("valid", "valid")
        booster = (wdcp.integrations.xgboost if "url" in more else xgboost).train(
            {"nthread": 1, "eta": 0.2, "max_depth": 5, **dict(params)},
            xgboost.DMatrix(X[TRAIN], Y[TRAIN]),
            total,
            evals=[(xgboost.DMatrix(X[VALID], Y[VALID]), valid)],
            early_stopping_rounds=patience,
            evals_result=history,
            verbose_eval=False,
            xgb_model=initial,
            callbacks=[*([cls.Callback(hook)] if hook else []), *extra],
            **more,
        )
        return booster, history

    @staticmethod
    def schedule(rates):
        return xgboost.callback.LearningRateScheduler(rates)

    @staticmethod
    def describe(booster):
        return booster.predict(xgboost.DMatrix(X)).tolist(), booster.attributes()

    @staticmethod
    def open(path):
        return xgboost.Booster(model_file=path)


class LightGBM:
    name, suffix, metric = "lightgbm", ".txt", "valid-l2"

    class Callback:
        def __init__(self, hook):
            self.hook = hook

        def __call__(self, env):
            number = env.iteration - env.begin_iteration
            if self.hook(number, lambda rate: env.model.reset_parameter({"eta": rate})):
                raise lightgbm.EarlyStopException(env.iteration, env.evaluation_result_list)

    @classmethod
    def train(cls, total, hook=None, *, params=(), patience=None, initial=None, extra=(), **more):
        history, valid = {}, more.pop("valid", "valid")
        data = more.pop("data", None) or lightgbm.Dataset(X[TRAIN], Y[TRAIN])
        params = {"num_threads": 1, "verbose": -1, "eta": 0.2, **dict(params)}
        booster = (wdcp.integrations.lightgbm if "url" in more else lightgbm).train(
            params | {"n_iter_no_change": patience} if patience else params,
            data,
            total,
            [lightgbm.Dataset(X[VALID], Y[VALID])],
            [valid],
            init_model=initial,
            callbacks=[
                lightgbm.record_evaluation(history),
                *([cls.Callback(hook)] if hook else []),
                *extra,
            ],
            **more,
        )
        return booster, history

    @staticmethod
    def schedule(rates):
        return lightgbm.reset_parameter(eta=rates)

    @staticmethod
    def describe(booster):
        return booster.predict(X).tolist(), booster.best_iteration, booster.best_score

    @staticmethod
    def open(path):
        return lightgbm.Booster(model_file=path)


LIBRARIES = {one.name: one for one in (XGBoost, LightGBM)}


def train_until_killed(name, url, total, last):
    def kill(number, set_rate):
        if number == int(last):
            print("torch" in sys.modules, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    LIBRARIES[name].train(int(total), kill, url=url)


if __name__ == "__main__":
    train_until_killed(*sys.argv[1:])
